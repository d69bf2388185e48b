#!/usr/bin/env bash
# All that has never run on a GPU, with no network: the CUDA tests, the benchmark, then a short study.
# Usage: on_gpu.sh OUTPUT_FOLDER [PHOTOGRAPHS [CUB_FOLDER]]. Checkpoints come from the Hugging Face cache ($HF_HOME).
set -euo pipefail
cd "$(dirname "$0")/../.."
export SUBREG_HOME=$1 HF_HUB_OFFLINE=1
python=${PYTHON:-python}
"$python" -m pytest -q tests/test_cuda.py
"$python" -m tests.benchmarks.run --data "${2:-}" --images 20
if [ -n "${3:-}" ]; then
  "$python" -m subreg_lib.study.run --profile cub20 --data "$3" baseline continued subr mirror
  # Paper A's 224 px and 49 regions, in a folder of its own so that both sets of results are kept.
  SUBREG_HOME=$1/224px "$python" -m subreg_lib.study.run --profile cub20 --data "$3" \
    --settings '{model_options: {img_size: 224}}' baseline continued subr mirror
fi
