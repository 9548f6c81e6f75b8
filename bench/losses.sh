#!/usr/bin/env bash
# Usage: losses.sh ADAPTER [LOSS:STALENESS]...
# Trains the refund desk from a warmed-up adapter with each loss, and evaluates the last policy. Stages are called one
# by one, so that every batch is as stale as the bound allows, whatever the machine's speed.
set -euo pipefail

adapter="$1"
shift
[ $# -gt 0 ] || set -- {ppo,cispo,importance_sampling}:{3,0}
scratch="$(mktemp -d)"
trap 'rm -r "$scratch"' EXIT
here="$(cd "$(dirname "$0")" && pwd)"
sed "/^demonstrations/d; s|\"\.\./|\"$here/../|" "$here/../pipelines/refund-desk.toml" >"$scratch/desk.toml"

for variant in "$@"; do
    loss="${variant%:*}" bound="${variant#*:}"
    stage() {
        "${ROLLBOOK:-rollbook}" "$1" "$scratch/desk.toml" --from "$adapter" --set "name=$loss-$bound" --set "train.loss=$loss" \
            --set "train.max_steps_off_policy=$bound" --set optimizer.keep_last=1 "${@:2}"
    }
    stage prepare
    for _ in $(seq "$bound"); do stage rollout; done
    for step in $(seq 30); do
        stage rollout && stage score && stage advantage && stage train --set "train.steps=$step"
    done
    stage eval --policy 30
done
