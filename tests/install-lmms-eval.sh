#!/bin/sh
# lmms-eval and Hugging Face datasets, for `make test-e2e`. Their pins conflict with ours, so they
# get an environment of their own, which borrows torch and the rest from .venv.
set -eu
cd "$(dirname "$0")/.."
folder="$PWD/.venv/lmms"
[ -f "$folder/done" ] && exit
packages() { "$1/bin/python" -c 'import site; print(site.getsitepackages()[0])'; }

.venv/bin/python -m venv --without-pip "$folder"
packages .venv > "$(packages "$folder")/borrowed.pth"
"$folder/bin/python" -m pip install --quiet --no-compile --no-warn-conflicts lmms-eval==0.7.3 'filelock<4'
touch "$folder/done"
