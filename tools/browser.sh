#!/usr/bin/env bash
# Makes sure of the browser that the console's tests drive. It comes from the system's packages,
# since conda-forge has no Chromium.
set -euo pipefail

if PATH=/usr/bin:/bin command -v chromedriver >/dev/null; then
    exit 0
fi
packages=(chromium chromium-driver fonts-liberation)
if ((EUID != 0)) || ! command -v apt-get >/dev/null; then
    echo "The console's tests need Chromium and /usr/bin/chromedriver. On Debian: apt-get install ${packages[*]}" >&2
    exit 1
fi
echo "tools: installing from the system's packages: ${packages[*]}" >&2
apt-get update --quiet
DEBIAN_FRONTEND=noninteractive apt-get install --yes --quiet --no-install-recommends "${packages[@]}"
