#!/usr/bin/env bash
# Usage: pack-gpu.sh [BINARY]
# Writes gpu-kit/, which is all that a machine with a GPU and PyTorch needs. With no binary, it builds one.
set -euo pipefail
root="$(cd "$(dirname "$0")/.." && pwd)"
limit=$((60 << 20))

[ $# -gt 0 ] || (cd "$root" && cargo build --locked --release --features cuda)
kit="$root/gpu-kit"
mkdir -p "$kit"
strip -o "$kit/rollbook" "${1:-${CARGO_TARGET_DIR:-$root/target}/release/rollbook}"
xz -f -T0 "$kit/rollbook"
cp "$root/bench/gpu.py" "$root/bench/peers.py" "$kit"
bytes="$(du -sb "$kit" | cut -f1)"
echo "$kit: $((bytes >> 20)) MiB"
# Together with the repository, it then fits in 64 MiB.
[ "$bytes" -le "$limit" ] || { echo "that is over $((limit >> 20)) MiB" >&2; exit 1; }
