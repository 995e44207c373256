from h import *
OLD=dict(C=0,EF=0,W1=16,DP=0,DT=0,ST=0,SB=5)
def descend(b,space,best=None,passes=1):
    best=dict(best or {})
    for _ in range(passes):
        for k,vs in space.items():
            base=b.time(**best); r={v:b.time(**{**best,k:v}) for v in vs if best.get(k)!=v}
            print(f'  {k}: now {base:.0f} |',' '.join(f'{v}:{t-base:+.0f}' for v,t in r.items()),flush=True)
            if r and min(r.values())<base*0.997: best[k]=min(r,key=r.get)
    return best
G=dict(EF=[0,1],PF=[0,1],T=[0,1,2,3],W1=[4,8,16],PB=[0,4,9,18],NB=[0,4,8,16],AP=[2,6])
Q=dict(G,DP=[0,132,264],DT=[0,1],DW=[3,5,6,9,16],UW=[2,4,8],ST=[0,1],SB=[4,5],SP=[0,1],NE=[0,264,100000])
H=dict(EF=[0,1],T=[0,3],HE=[0,2,4,12],HT=[0,1],ST=[0,1],SB=[4,5],PB=[0,9],W1=[8,16])
if __name__=='__main__':
  for k,ns in (('q',(1,4,16)),('f',(1,4,16)),('l',(1,)),('s',(1,))):
    t=time.time(); b=Bench(k)
    for n in ns:
        b.at(n); (b.timeline if n==1 and k in 'qf' else b.show)(**OLD); b.show()
        best=descend(b,H if n==16 else Q if k in 'qf' else G); b.timeline(**best)
        if n>1:
            for plan in ['moe=direct','moe=sorted','deltanet=unfused']+['gemm=gemm_stream_sm80/rows16']*(n==16):
                with opforge.override(plan=plan): print(plan,end=' '); b.show(**best)
    print('took',time.time()-t,flush=True); del b
