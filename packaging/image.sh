#!/usr/bin/env bash
# image.sh FILE NAME x86_64|aarch64 PROGRAM [ROOT...]: writes a container image that runs that program, with a layer
# for each root below it. It needs no container engine, and the format is that of `docker save`.
set -euo pipefail
file=$1 name=$2 architecture=${3/x86_64/amd64} program=$4
shift 4
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

mkdir "$work/image"
install -D "$program" "$work/top/usr/local/bin/${program##*/}"
chmod -R u=rwX,go=rX "$work/top"
layers=() digests=()
for root in "$@" "$work/top"; do
	layer=layer${#layers[@]}.tar
	tar -cf "$work/image/$layer" --owner=0 --group=0 --numeric-owner --sort=name --exclude='./dev/*' --exclude=gconv -C "$root" .
	layers+=("\"$layer\"")
	digests+=("\"sha256:$(sha256sum <"$work/image/$layer" | cut -d' ' -f1)\"")
done
IFS=,
cat >"$work/image/config.json" <<END
{
  "os": "linux",
  "architecture": "${architecture/aarch64/arm64}",
  "config": {"Entrypoint": ["${program##*/}"], "Env": ["PATH=/usr/local/bin:/usr/sbin:/usr/bin"]},
  "rootfs": {"type": "layers", "diff_ids": [${digests[*]}]}
}
END
echo "[{\"Config\": \"config.json\", \"RepoTags\": [\"$name\"], \"Layers\": [${layers[*]}]}]" >"$work/image/manifest.json"
(cd "$work/image" && tar -c --owner=0 --group=0 -- *) >"$file"
