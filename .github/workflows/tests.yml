# GitHub's Linux runners have KVM, so the drivers' tests run on it directly, with the Firecracker that users get.
name: Tests

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:
    inputs:
      full:
        description: Run every test, and not only CI's
        type: boolean

permissions:
  contents: read

jobs:
  drivers:
    name: The drivers, as an ordinary user on Ubuntu
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - name: Allow KVM and user namespaces
        run: |
          sudo setfacl -m "u:$USER:rw" /dev/kvm
          sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0
      - name: Set up
        run: scripts/setup dev --vmm firecracker
      - name: Time this host
        run: .venv/bin/zeish doctor --test
      - name: Test Firecracker and QEMU on KVM
        run: .venv/bin/pytest tests/nested -rfEs

  suite:
    name: The suite, on Debian
    runs-on: ubuntu-24.04
    timeout-minutes: ${{ inputs.full && 240 || 45 }}
    container:
      image: python:3.11-bookworm
      options: --privileged --init
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0 # tests/released/ takes earlier releases from the history
      - name: Test
        run: |
          git config --global --add safe.directory "$GITHUB_WORKSPACE"
          ${{ inputs.full && 'scripts/test --full' || '.ci/run' }}
