#!/usr/bin/env bash
# scripts/test_torch.sh 2.8.0: tests that every entry point compiles to one graph on that release of torch.
# Further arguments go to pytest in place of that choice of tests. diffusers itself needs 2.6.
set -euo pipefail
cd "$(dirname "$0")/.."
version=${1:?Name a release of torch, such as 2.8.0}
shift
[ $# -gt 0 ] || set -- tests/dispatch/test_one_graph.py tests/integrations/test_diffusers.py tests/integrations/test_transformers.py -k one_graph
folder=.cache/torch-$version
[ -d "$folder" ] || "${PYTHON:-python3}" -m venv "$folder"
bin=$folder/bin
[ -d "$bin" ] || bin=$folder/Scripts
"$bin/python" -m pip install --quiet "torch==$version" --editable ".[dev]"
exec "$bin/python" -m pytest "$@"
