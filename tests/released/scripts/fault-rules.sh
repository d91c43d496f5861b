#!/usr/bin/env bash
# Gives a hub each rule, and prints whether it is random. Together they use every key, unit and word.
set -euo pipefail

rules=(
	{loss,duplicate,reorder}'=0.5%' delay=1{ns,us,µs,μs,ms,s,min} jitter=5us rate=10{k,K,m,M,g,G}bps
	block chaos timeout=500ms status={{1..15},18} memlock max-{qp,cq,pd,ah,mr,pages}'=4'
	'admin=any,'{fail,fail=ENOMEM,fail=EINVAL,fail=EOPNOTSUPP,stall=2s}
	admin={create,modify,query,destroy}_qp',fail' admin={create,destroy}_{ah,cq,eq}',fail'
	admin={reg,dereg,alloc}_mr',fail' admin={alloc,dealloc}_{pd,uar}',fail'
	admin={get_feature,set_feature,get_stats,service}',fail'
	admin={create,destroy,attach,modify,detach}_event_counter',fail'
	'block,'{from=node0,to=node1,node=node0,between=node0:node1,card=0,op={send,read,write}}
	'block,'{after=100,after=2s,for=10,for=500ms,nth=100} 'Loss = 5%, from=node0, to=node1'
)
softefa serve --nodes 2 &
softefa status --wait 500 >&2
for rule in "${rules[@]}"; do
	softefa fault add --seed 7 "$rule" >&2
done
softefa fault list --json | python3 -c '
import json, sys
for rule in json.load(sys.stdin):
    print(rule["rule"], "is random" if rule["seed"] == 7 else "is not random")'
