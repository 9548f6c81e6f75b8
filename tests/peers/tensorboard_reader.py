"""Prints every scalar that TensorBoard's own reader finds in a folder, by run and tag."""

import json
import sys

from tensorboard.backend.event_processing.event_multiplexer import EventMultiplexer

reader = EventMultiplexer(size_guidance={"scalars": 0}).AddRunsFromDirectory(sys.argv[1]).Reload()
found = {
    run: {tag: [[event.step, event.value] for event in reader.Scalars(run, tag)] for tag in tags["scalars"]}
    for run, tags in reader.Runs().items()
}
print(json.dumps(found))
