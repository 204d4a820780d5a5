from jax_cutlass._src.model.plan import *
from jax_cutlass._src.model.spec import *
from jax_cutlass._src.planning import tiles, tiny
def choose(arrs, card, inv):
    a = next(iter(arrs)); p=a.problem
    if max(p.m,p.n,p.k)<=16 and tiny.is_dense_batch(p): return a, tiny.tiny_plan(p, TinySpec(p.a.dtype,p.b.dtype,p.out.dtype), 8)
    t = tiles.TILES[(p.m+p.n)%4]
    d = round_up(ceil_div(p.k, 1+p.k//100), t.depth); s=ceil_div(p.k,d)
    return a, TiledPlan(GemmSpec(t,p.a.dtype,p.b.dtype,"float32" if s>1 else p.out.dtype,p.a.k_contiguous,p.b.k_contiguous,p.a.dtype==p.b.dtype=="float32"), d, s, ReduceSpec(p.out.dtype) if s>1 else None)
def usual_kernels(card): return [ReduceSpec("float32")]
