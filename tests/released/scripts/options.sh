#!/usr/bin/env bash
# Prints each subcommand, option and positional argument that --help shows and the parser accepts.
set -euo pipefail
touch file

# Values that an option must accept, given the option and the name of its value.
values() {
	case "$1 $2" in
	'--kernel '*) echo latest 6.12 file ;;
	'--instance '*) echo p5.48xlarge P5.48XLARGE ;;
	*'<ADDR>'*) echo 127.0.0.1:7471 'localhost:7471,[::1]:7471' ;;
	*'<DIR>') echo . ;;
	*'<KIND>') echo stale-key stale-key,flushed ;;
	*'<kvm|tcg>') echo kvm tcg ;;
	*'<N>') echo 2 ;;
	*'<OPTIONS>') echo quiet -s ;;
	*'<RULE>') echo chaos ;;
	*'<SECONDS>') echo 30 0.5 ;;
	*'<SIZE>') echo 512M 4G 4GiB 1024 ;;
	*'<VERSION>') echo 0.1 0.2 0.3 ;;
	*) echo file ;;
	esac
}

# The parser reads the words in order, so it reaches --help only if it accepts all that come before.
accepts() { "$@" --help >/dev/null; }

section() { sed -n "/^$1:/,/^[A-Z]/p"; }

describe() {
	local help options option name examples example
	help=$("$@" --help)
	echo "$*"
	section Arguments <<<"$help" | sed -En "s/^  ([[<][A-Z]+[]>.]+).*/$* \1/p"
	while read -r options name; do
		for option in ${options//,/ }; do
			read -ra examples <<<"$(values "$option" "$name")"
			if [ -z "$name" ]; then
				if accepts "$@" "$option"; then echo "$* $option"; fi
				continue
			fi
			for example in "${examples[@]}"; do
				if accepts "$@" "$option" "$example"; then echo "$* $option $name accepts $example"; fi
			done
		done
	done < <(sed -En 's/^ {2,6}((-[a-zA-Z],) )?(--[a-z0-9-]+)( <[^>]+>\.*)?.*/\2\3\4/p' <<<"$help")
	for name in $(section Commands <<<"$help" | awk '/^  [a-z]/ { print $1 }'); do
		if [ "$name" != help ]; then
			describe "$@" "$name"
		elif "$@" help >/dev/null; then
			echo "$* help"
		fi
	done
}

if accepts softefa run --no-such-option || accepts softefa run --cards many; then
	echo '--help hides mistakes, so this script would prove nothing' >&2
	exit 1
fi
set -f
describe softefa
