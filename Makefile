PYTHON ?= python3

# Root's cache is not in its home: Postgres drops to `nobody`, who must be able to run the tools.
ifneq ($(SLIPWAY_CACHE),)
CACHE := $(if $(filter /%,$(firstword $(SLIPWAY_CACHE))),,$(CURDIR)/)$(SLIPWAY_CACHE)
else ifeq ($(shell id -u),0)
CACHE := /var/cache/slipway
else
CACHE := $(or $(XDG_CACHE_HOME),$(HOME)/.cache)/slipway
endif

export CARGO_TARGET_DIR := $(or $(CARGO_TARGET_DIR),$(CACHE)/target)
export SLIPWAY_TOOLS := $(CACHE)/tools
BIN := "$$SLIPWAY_TOOLS/bin"
# The package's own launcher needs an activated conda environment.
TSC := $(BIN)/node "$$SLIPWAY_TOOLS/conda/lib/node_modules/typescript/bin/tsc"

VERSION := $(shell sed -n 's/^version = "\(.*\)"$$/\1/p' Cargo.toml)
PYTHON_FOLDERS := tools integration/containers
DIST ?= $(CARGO_TARGET_DIR)/dist

# Cargo uses every core by itself, so -j is neither obeyed nor passed on.
.NOTPARALLEL:
unexport MAKEFLAGS MFLAGS

.PHONY: help cache tools browser build test test-containers demo sim bench chaos lint audit check image push-images dist

help:
	@echo 'make demo             start the sandbox and play the demo'
	@echo 'make test             run every test that needs no Docker; ARGS=name runs those that match'
	@echo 'make test-containers  test the image, Compose, a real node, the archive and cargo install;'
	@echo '                      ARGS=--quick uses the debug build and leaves out the last two'
	@echo 'make lint             check formatting, lints and the dependency policy'
	@echo 'make audit            check the dependencies for advisories; needs the network'
	@echo 'make check            lint and test'
	@echo 'make sim              run the simulator on a release build, with ARGS'
	@echo 'make bench            run the benchmarks on a release build, with ARGS'
	@echo 'make chaos            run the chaos test on a release build, with ARGS'
	@echo 'make build            build every crate and test'
	@echo 'make image            build the image slipway:$(VERSION); ARGS go to docker build'
	@echo 'make push-images      build and push REGISTRY/slipway:$(VERSION); PLATFORMS=a,b needs buildx'
	@echo 'make dist             pack a release binary, the charts and the manual into DIST'
	@echo 'make tools            install the pinned tools'
	@echo
	@echo "Tools (SLIPWAY_CACHE moves them): $$SLIPWAY_TOOLS"
	@echo "Build output: $$CARGO_TARGET_DIR"

# Made before cargo can make it under a umask that shuts `nobody` out.
cache:
	@umask 022 && mkdir -p "$$SLIPWAY_TOOLS"

tools: cache
	@$(PYTHON) tools/install.py "$$SLIPWAY_TOOLS"

build: cache
	cargo build --locked --workspace --all-targets

browser:
	@tools/browser.sh

test: tools browser build
	cargo test --locked --workspace $(ARGS)

test-containers: tools
	@exec $(BIN)/python -B integration/containers $(ARGS)

demo: tools
	cargo build --locked --workspace --bin slipway --bin slipway-demo
	@exec "$$CARGO_TARGET_DIR/debug/slipway-demo"

sim: cache
	cargo build --locked --release --package slipway-sim
	@exec "$$CARGO_TARGET_DIR/release/slipway-sim" $(ARGS)

bench chaos: tools
	cargo build --locked --release --workspace --bins
	@exec "$$CARGO_TARGET_DIR/release/slipway-$@" $(ARGS)

lint: tools
	cargo fmt --all --check
	cargo clippy --locked --workspace --all-targets -- -D warnings
	$(BIN)/buf lint
	$(BIN)/buf format --diff --exit-code
	$(BIN)/ruff check --no-cache $(PYTHON_FOLDERS)
	$(BIN)/ruff format --no-cache --check $(PYTHON_FOLDERS)
	$(BIN)/mypy --strict --config-file tools/pyproject.toml --cache-dir /dev/null $(PYTHON_FOLDERS)
	$(BIN)/biome ci --error-on-warnings --config-path tools/biome.json crates/server/assets
	$(TSC) --noEmit --allowJs --checkJs --strict --target es2022 --module es2022 crates/server/assets/console.js
	$(BIN)/shellcheck .ci/run tools/*.sh integration/containers/stand-ins/*.sh
	$(BIN)/actionlint -shellcheck $(BIN)/shellcheck -pyflakes '' .github/workflows/*.yml
	$(BIN)/cargo-deny --locked check licenses bans sources

audit: tools
	$(BIN)/cargo-deny --locked check advisories

check: lint test

image:
	docker build --tag slipway:$(VERSION) $(ARGS) .

push-images: PUSHED = $(REGISTRY:/=)/slipway:$(VERSION)
push-images:
	$(if $(REGISTRY),,$(error name your registry: make push-images REGISTRY=registry.example.com/team))
ifeq ($(PLATFORMS),)
	docker build --tag $(PUSHED) $(ARGS) .
	docker push $(PUSHED)
else
	docker buildx build --platform $(PLATFORMS) --tag $(PUSHED) --push $(ARGS) .
endif

dist: cache
	cargo build --locked --release --package slipway
	@tools/dist.sh "$$CARGO_TARGET_DIR/release/slipway" "$(DIST)"
