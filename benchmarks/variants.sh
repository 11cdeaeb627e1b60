#!/usr/bin/env bash
# Every row of TBRNet's Tables 1 and 2, with the tiny encoder: variants.sh VIDEOS OUT [OPTION...]
set -euo pipefail
videos=$1 out=$2
shift 2

train() {
    tbrnet train-encoder "$videos" "$out/$1" --preset tiny --epochs 10 "${@:2}" >/dev/null
}

for connection in multiply add direct-multiply direct-add multiply-to-motion add-to-motion \
    multiply-both none; do
    train "$connection" --connection "$connection" "$@"
done
train c3d --no-shortcuts "$@"
for stream in appearance motion; do
    train "res-c3d-$stream" --streams "$stream" "$@"
    train "c3d-$stream" --streams "$stream" --no-shortcuts "$@"
done
others=()
for folder in "$out"/*/; do
    [[ $folder == "$out/multiply/" ]] || others+=("$folder")
done
tbrnet report "$out/multiply" "${others[@]}" --out "$out/report.html"
