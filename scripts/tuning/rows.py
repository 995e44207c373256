import json, torch, time, opforge, sys
from functools import partial
from opforge._specs import rows_for, SPECS
from opforge._bench.measure import input_sets
from opforge._bench.timing import time_calls
from opforge._checks.samples import Samples
from opforge._checks.run import run
d=torch.device('cuda',0); S=Samples(d,torch.bfloat16); old={r['name']:r['time_us'] for r in json.load(open('docs/results/h100.json'))['rows']}
for r in rows_for(d):
    if r.name not in old or (old[r.name]>130 and not r.name.startswith(('gdn','linear/8192','moe/qwen35/16'))) or r.name.startswith('moe/qwen35-int4/1'*1+'6'): continue
    a=SPECS[r.op].arguments(r.case,S); o=run(r.op,a); sets=input_sets(r,a,S,SPECS[r.op].bytes_moved(a,o))
    f=lambda:time_calls([[partial(getattr(opforge,r.op),**x) for x in sets]],d,True)[0]
    t=f()
    with opforge.override(constant_weights=True): c=f() if 'linear' in r.op or r.op.endswith('_moe') else ''
    print(r.name,old[r.name],t,f'{t/old[r.name]:.2f}',c,flush=True)
