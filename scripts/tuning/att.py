import torch, opforge, os, sys
from opforge._specs.attention import extend_row, attention_row
from opforge._bench.measure import measure
from opforge._bench.timing import time_calls
from opforge._checks.samples import Samples
from opforge._specs import SPECS
from opforge._checks.run import verify
from functools import partial
d=torch.device('cuda',0); S=Samples(d,torch.bfloat16)
for op in ('paged_attention','varlen_attention'):
  for c in SPECS[op].cases:
    for tier in ('sm90','sm80'):
      with opforge.override(tier=tier):
        a=SPECS[op].arguments(c,S); verify(op,a)
        for p in opforge.other_plans():
            with opforge.override(plan=p): verify(op,a)
print('right')
for r in [extend_row(256,1,32768,q) for q in (2,4,5,16,64,512)]+[extend_row(256,1,131072,8)]+[extend_row(128,1,32768,q) for q in (4,8,9,100,300)]+[extend_row(256,1,2048,q) for q in (5,64,300)]+[extend_row(256,16,4096,q) for q in (4,5)]+[attention_row('prefill',128,1,8192),attention_row('prefill',256,1,8192),attention_row('prefill',128,8,1024),attention_row('decode',256,1,4096)]:
    m=measure(r._replace(series='x'),d,torch.bfloat16,False); print(m.name,m.time_us,m.peers_us,m.wrong,opforge.last_plan(),flush=True)
from opforge._bench.sweep import sweeps_for
for r in sweeps_for(d):
    if r.name in ('prefill-softcap/256/1/8192','sample/1','sample/1/top-k/128','sample/1/top-k/1024','sample/1/top-k/2048'):
        m=measure(r,d,torch.bfloat16,False); print(m.name,m.time_us,m.wrong,flush=True)
for r in [attention_row('decode',dim,n,l) for dim,n,l in ((256,1,1024),(256,1,4096),(256,1,8192),(128,1,4096),(128,1,8192),(128,4,1024),(128,4,2048),(128,16,512),(256,16,1024),(256,16,2048),(256,1,200))]:
    a=[SPECS[r.op].arguments(r.case,S) for _ in range(16)]; o={}
    for plan in ('','attention=split_kv','attention=cluster4','attention=cluster8','attention=cluster16'):
        with opforge.override(plan=plan): t=time_calls([[partial(opforge.paged_attention,**x) for x in a]],d,True)[0]; o[plan[10:] or '*'+opforge.last_plan()[10:]]=t
    print(r.name,o,flush=True)
