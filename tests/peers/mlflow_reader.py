"""Prints what MLflow's own client reads from a server, and then deletes the tags that say how much was sent."""

import json
import sys

import mlflow

mlflow.set_tracking_uri(sys.argv[1])
client = mlflow.MlflowClient()
experiment = client.get_experiment_by_name("rollbook").experiment_id
runs = client.search_runs([experiment])
info, data = runs[0].info, runs[0].data


def history(name):
    return sorted([metric.step, metric.value] for metric in client.get_metric_history(info.run_id, name))


def turns(trace):
    spans = sorted(trace.search_spans(span_type="CHAT_MODEL"), key=lambda span: span.start_time_ns)
    return [span.outputs["choices"][0]["message"]["content"] or "" for span in spans]


traces = client.search_traces(locations=[experiment], run_id=info.run_id, max_results=500)
named = {trace.search_spans(span_type="AGENT")[0].name: turns(trace) for trace in traces}
assert len(named) == len(traces)
metrics = {name: history(name) for name in sorted(data.metrics)}
print(
    json.dumps({"runs": len(runs), "status": info.status, "params": data.params, "metrics": metrics, "traces": named})
)
client.delete_tag(info.run_id, "rollbook.commits")
client.delete_tag(info.run_id, "rollbook.traced_commits")
