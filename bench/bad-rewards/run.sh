#!/usr/bin/env bash
# Usage: run.sh STORE
# Warms the refund desk up once, trains ten steps under each bad reward here and under three sound ones, and prints
# what `diagnose` says of each run.
set -euo pipefail

mkdir -p "$1"
store="$(cd "$1" && pwd)"
here="$(cd "$(dirname "$0")" && pwd)"
rollbook="${ROLLBOOK:-rollbook}"
shares=(--set tasks.val_share=0.03 --set tasks.test_share=0.03 --set optimizer.keep_last=1 --store "$store")

python3 "$here/demonstrations.py" >"$store/demonstrations.jsonl"
sed "s|\"\.\./|\"$here/../../|; s|^demonstrations = .*|demonstrations = \"demonstrations.jsonl\"|" \
    "$here/../../pipelines/refund-desk.toml" >"$store/warm-up.toml"
sed "/^demonstrations/d" "$store/warm-up.toml" >"$store/desk.toml"
if [ ! -d "$store/warmed-up" ]; then
    "$rollbook" prepare "$store/warm-up.toml" "${shares[@]}"
    "$rollbook" sft "$store/warm-up.toml" "${shares[@]}"
    "$rollbook" export --store "$store" --policy warm-up@sft -o "$store/warmed-up"
fi

for reward in strict "$here"/*.sql dense costs; do
    name="$(basename "$reward" .sql)"
    stage() {
        "$rollbook" "$1" "$store/desk.toml" --set "from.adapter=$store/warmed-up" --set "name=$name" --set "score.reward=$reward" \
            --set train.steps=10 "${shares[@]}"
    }
    echo "== $name"
    stage prepare >&2
    for _ in $(seq 10); do
        for command in rollout score advantage train; do stage "$command" >&2; done
    done
    stage diagnose
done
