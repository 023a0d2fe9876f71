name: release

on:
  push:
    tags: ["v*"]
  workflow_dispatch:
    inputs:
      gpu:
        description: Also build and test plans on a self-hosted GPU or Jetson runner
        type: boolean
        default: false

permissions:
  contents: read

jobs:
  artifacts:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
          fetch-depth: 0  # The tests run an earlier release.
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - run: make lint test release
      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }} # A failed run's reports say why it failed.
        with:
          name: release
          path: dist

  # Set the repository variable GPU_RUNNER to true once a runner has the label gpu. Without one, this job would wait.
  gpu:
    needs: artifacts
    if: ${{ inputs.gpu || vars.GPU_RUNNER == 'true' }}
    runs-on: [self-hosted, linux, gpu]
    timeout-minutes: 180
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
          fetch-depth: 0  # The tests run an earlier release.
      - uses: actions/download-artifact@v4
        with:
          name: release
          path: dist
      - run: make release-gpu
      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with:
          name: release-gpu
          path: build/gpu
