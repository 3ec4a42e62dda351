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
    timeout-minutes: 60
    container:
      image: python:3.11  # Debian, where .ci/run can install Chromium
      options: --init --privileged  # the tests of `check` mount overlays
    steps:
      - uses: actions/checkout@v4
      - run: .ci/run
