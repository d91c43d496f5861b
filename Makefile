# Where the tests keep a Debian 13 root, a conda-forge environment and the guests' files.
export SOFTEFA_TEST_STACKS ?= /var/tmp/softefa-test-stacks-$(shell id -u)
PROGRAM = $(or $(CARGO_TARGET_DIR),target)/release/softefa
# Every target that tests or measures selects the same packages and profile, so they share one build.
WORKSPACE = --locked --workspace
TESTS = cargo test --release $(WORKSPACE)
WITH_CROSS = PATH="$(SOFTEFA_TEST_STACKS)/cross/bin:$$PATH"

.PHONY: bench build check demo dist fuzz lint lint-arm64 lint-rust setup soak test test-full

build:
	cargo build --release --locked --package softefa

dist:
	tests/setup.sh dist "$(SOFTEFA_TEST_STACKS)"
	$(WITH_CROSS) packaging/release.sh dist "$(SOFTEFA_TEST_STACKS)"

demo:
	tests/setup.sh demo
	$(MAKE) build
	"$(PROGRAM)" pair --require-traffic --timeout 120 -- fi_pingpong -p efa -e rdm -c

# The tests compile while their packages arrive.
setup:
	tests/setup.sh demo
	$(TESTS) --no-run --quiet & tests/setup.sh test "$(SOFTEFA_TEST_STACKS)" && wait $$!
	tests/setup.sh guests "$(SOFTEFA_TEST_STACKS)" "$(PROGRAM)"

# ROWS picks rows. benches/peers/main.rs describes SOFTEFA_BENCH_BASELINE and SOFTEFA_BENCH_ROUNDS.
bench: setup
	cargo bench $(WORKSPACE) --bench peers -- $(ROWS)

# Needs `cargo install cargo-fuzz`. Without a sanitizer it runs on stable Rust.
TARGETS = $(basename $(notdir $(wildcard fuzz/src/bin/*.rs)))
SECONDS = 300
fuzz:
	set -e; for target in $(TARGETS); do \
		cargo fuzz run --sanitizer none --release --debug-assertions --features libfuzzer $$target \
			-- -max_total_time=$(SECONDS) -timeout=30 -len_control=0; \
	done

soak: build
	tests/soak.sh "$(PROGRAM)" 1200

# This is the inner loop. It needs no root and no set-up, so it leaves out the tests that need the stacks.
check: lint-rust
	SOFTEFA_TEST_MATRIX=none timeout 1800 $(TESTS) --exclude softefa-abi-tests --no-fail-fast --quiet

lint-rust:
	cargo fmt --all --check
	rustfmt --check examples/cargo/src/lib.rs
	cargo clippy --release $(WORKSPACE) --all-targets -- -D warnings

# Only a build assembles, so the two libraries, which have all the assembly, are built too.
# They are not linked, which under Zig takes the LTO of a release.
ARM64 = --locked --target aarch64-unknown-linux-gnu.2.17 --target-dir target/arm64 --config profile.dev.debug=false
lint-arm64:
	$(WITH_CROSS) cargo-zigbuild clippy $(ARM64) --package softefa -- -D warnings
	set -e; for library in rdma-core-shim cuda; do \
		$(WITH_CROSS) cargo-zigbuild rustc $(ARM64) --package softefa-$$library --lib --crate-type rlib; \
	done

lint: setup
	$(MAKE) lint-rust lint-arm64
	shellcheck .ci/run $(shell find tests benches examples packaging -name '*.sh')
	"$(SOFTEFA_TEST_STACKS)/linters/bin/ruff" check --no-cache --quiet tests examples packaging
	"$(SOFTEFA_TEST_STACKS)/linters/bin/mypy" --strict --cache-dir=/dev/null examples/pytest/conftest.py packaging/python
	luacheck --quiet packaging --read-globals Proto ProtoField Dissector DissectorTable base wtap wtap_encaps
	cppcheck --quiet --error-exitcode=1 --enable=warning,portability -DRDMA_CORE=65 tests examples

# Each case of the suite has its own time limit. This one covers the unit tests.
LIMIT = 3600
test: lint
	timeout $(LIMIT) $(TESTS) --no-fail-fast

test-full: export SOFTEFA_TEST_MATRIX = full
test-full: LIMIT = 10800
test-full: test
