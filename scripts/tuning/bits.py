import torch, opforge
from opforge._checks.samples import Samples
from opforge._checks.spec import Case
from opforge._checks.run import run
from opforge._specs import SPECS
S=Samples(torch.device('cuda',0),torch.bfloat16)
for kind in (None,'fp8r'):
  for t in (1,3,4):
    for op,c in [('linear',Case(t,2048,4096,kind=kind)),('linear',Case(t,12301,2048,kind=kind)),('norm_linear',Case(t,12352,2048,kind=kind)),('routed_moe',Case(t,128,8,2048,512,shared_width=512,kind=kind,shared_kind=kind))]:
        a=SPECS[op].arguments(c,S); w=run(op,a)
        with opforge.override(constant_weights=True): g=run(op,a); k=opforge.last_kernels()
        print(op,t,kind,k[-1],all(map(torch.equal,w,g)),flush=True)
