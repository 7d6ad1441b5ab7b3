#!/usr/bin/env bash
# Regenerates client/lsqfront/v1 from the .proto files.
# Generated code refuses a runtime older than its generator, so the generator is pinned to the
# oldest supported release, in an environment of its own.
set -euo pipefail
cd "$(dirname "$0")"
tools=$(mktemp -d)
trap 'rm -rf "$tools"' EXIT
python3 -m venv "$tools"
"$tools/bin/pip" install --quiet grpcio-tools==1.78.0
protoc=("$tools/bin/python" -m grpc_tools.protoc --proto_path=.)
"${protoc[@]}" --python_out=../client --pyi_out=../client lsqfront/v1/*.proto
"${protoc[@]}" --grpc_python_out=../client lsqfront/v1/service.proto
