#!/usr/bin/env bash
# Sets up .venv if need be, and runs the tests. Arguments go to pytest: `scripts/test.sh -m gpu`.
set -euo pipefail
cd "$(dirname "$0")/.."
python3 -m venv .venv
.venv/bin/pip install -q -e ".[test]"
exec .venv/bin/pytest -q -n 2 "$@"
