import os, sys, re, time, torch, transformers, statistics as st
from torch.profiler import profile, ProfilerActivity
import opforge
from opforge._bench.model import SHAPES, _SAMPLING
from opforge._models.families import architecture_of
from opforge._runner.checkpoint import Checkpoint
from opforge._runner.llm import LLM
M={'q':('qwen3.5-35b-a3b',None,8,40,345),'f':('qwen3.5-35b-a3b','fp8',8,40,345),'l':('llama-3-8b',None,4,32,355),'s':('qwen3-0.6b',None,28,28,0)}
class Bench:
    def __init__(s,key):
        name,quant,s.L,s.full,s.ends=M[key]; s.key=key
        t,shape=SHAPES[name]
        s.cfg=transformers.AutoConfig.for_model(t,max_position_embeddings=131072,**{**shape,'num_hidden_layers':s.L})
        s.llm=LLM(Checkpoint(architecture_of(s.cfg)),device='cuda',dtype=torch.bfloat16,quantize=quant,distributed=False)
    def at(s,n,length=1024):
        s.n=n; s.length=length
        p=torch.randint(s.cfg.vocab_size,(n,length),generator=torch.Generator().manual_seed(0))
        for r in s.llm.stream(p,max_new_tokens=120,stop_tokens=(),**_SAMPLING):
            if r.prompt_index==n-1 and len(r.token_ids)==50: break
        torch.cuda.synchronize(); s.ex=s.llm._executor; return s
    @torch.inference_mode()
    def graph(s,**knobs):
        for k in [k for k in os.environ if k.startswith('K_')]: del os.environ[k]
        for k,v in knobs.items(): os.environ['K_'+k]=str(v)
        import ctypes; assert ctypes.CDLL('libcuda.so.1').cuCtxSetCacheConfig(knobs.get('X',0))==0
        s.old=s.ex._graphs; s.ex._graphs={}
        return s.ex.graph(s.ex.shape)
    def time(s,**knobs):
        g=s.graph(**knobs); ts=[]
        ev=[torch.cuda.Event(enable_timing=True) for _ in range(14)]
        g.replay()
        for e in ev: e.record(); g.replay()
        torch.cuda.synchronize()
        t=st.median(a.elapsed_time(b)*1e3 for a,b in zip(ev[2:],ev[3:]))
        return (t-s.ends)*s.full/s.L+s.ends
    def show(s,**knobs):
        t=s.time(**knobs); print(f'{s.key}/{s.n}/{s.length} {knobs} {t:.0f} us {s.n*1e6/t:.0f} tok/s',flush=True); return t
    def timeline(s,**knobs):
        s.show(**knobs); g=s.graph(**knobs); R=7
        with profile(activities=[ProfilerActivity.CUDA]) as p:
            for _ in range(R): g.replay()
            torch.cuda.synchronize()
        ev=sorted((e.time_range.start,e.time_range.end,e.name) for e in p.events() if e.device_type.name=='CUDA' and 'opforge' in e.name)
        n=len(ev)//R; per=(n-7)//s.L+1
        lo,hi=(n//2+per,n-3) if s.L==8 else (n//2,n//2+per+2)
        if s.L==8: lo=n-3-2*per-6
        for i in range(lo,hi):
            f=lambda j:st.median(ev[r*n+i][j]-ev[r*n+i-1][1] for r in range(1,R))
            name=re.search(r'(\w+)(<|\()',ev[i][2].replace('(anonymous namespace)','').replace('void ',''))[1]
            print(f'   {name:22} start {f(0):6.1f} end {f(1):6.1f}')
