name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-latest
    timeout-minutes: 90
    env:
      PARITY_TORCH_INDEX: https://download.pytorch.org/whl/cpu
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - uses: mamba-org/setup-micromamba@v2
      - name: Clone the trainers that publish no wheel
        run: |
          clone() {
            git clone --bare --quiet "https://github.com/$2.git" "$RUNNER_TEMP/$1"
            echo "$1=$RUNNER_TEMP/$1" >>"$GITHUB_ENV"
          }
          clone PRIME_RL_REPO PrimeIntellect-ai/prime-rl
          clone SLIME_REPO THUDM/slime
          clone NEMO_RL_REPO NVIDIA-NeMo/RL
      - run: .ci/run
