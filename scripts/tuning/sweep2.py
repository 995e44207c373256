from sweep import *
R=dict(X=[0,1],Ri=[0,1],Ro=[0,1],Ru=[0,1],RTi=[0,1],RTo=[0,1],RTu=[0,1],RTd=[0,1],RBi=[80,112,150,190],RBo=[80,112,160],RBu=[72,112,150,190],RBd=[90,112,160,190],RW=[8,16],DW=[6,9,16],UW=[4,8],SP=[0,1],T=[0,2,3],CN=[0,4],CT=[0,1],CP=[0,1,4],CS=[3,4],EU=[0,1],PB=[0,1])
D={k:R[k] for k in 'X Ri Ro RTi RTo RBi RBo T CN CT CP CS PB'.split()}; D['RM']=[4,32]; D['RL']=[1,2]
for k,ns in (('q',(1,4,16)),('f',(1,4,16)),('l',(1,)),('s',(1,))):
    b=Bench(k)
    for n in ns:
        b.at(n); b.show(R=0); (b.timeline if n==1 and k=='f' else b.show)()
        best=descend(b,dict(HE=[0,1],CN=[0,4],CC=[1,2,4],CP=[0,1,4],CT=[0,1]) if n==16 else R if k in 'qf' else D,passes=1+(n==1 and k in 'qf')); (b.timeline if n<16 else b.show)(**best)
    del b
