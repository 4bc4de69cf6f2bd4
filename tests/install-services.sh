#!/bin/sh
# Install the programs that `make test-e2e` runs: SLURM, strace, iproute2 and Chromium from
# Debian's packages, which needs root, and MinIO from conda-forge into .venv/services.
# Tests skip, saying why, for what cannot be installed; in CI they fail.
set -eu
cd "$(dirname "$0")/.."
PATH="$PATH:/usr/sbin:$PWD/.venv/services/bin"
has() { command -v "$1" >/dev/null; }

packages='iproute2 munge slurm-client slurmctld slurmd strace chromium'
if ! { has ip && has munged && has sbatch && has slurmctld && has slurmd && has strace && has chromium; }; then
    if [ "$(id -u)" = 0 ] && has apt-get; then
        apt-get update -qq
        # shellcheck disable=SC2086
        DEBIAN_FRONTEND=noninteractive apt-get install -qq -y --no-install-recommends $packages >/dev/null
    else
        echo "For the SLURM, tracing and browser tests, install: $packages" >&2
    fi
fi

if ! has minio; then
    if has micromamba; then
        micromamba create -y -q -p "$PWD/.venv/services" -c conda-forge minio-server
    else
        echo 'For the S3 tests, put minio on PATH, or install micromamba.' >&2
    fi
fi
