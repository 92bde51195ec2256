"""Differentiable functions of JAX and PyTorch, each with seeded arguments in its domain.

Each line of a table has one letter per argument (see `_sample_argument`), a module prefix, and the
functions. In an expression, `a`, `b` and `c` are the arguments. A bare name receives all of them.
"""

import zlib
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

JAX_TABLE = """
x jnp. sin cos tan sinh cosh tanh arcsinh arctan exp exp2 expm1 square negative abs fabs sinc cbrt
x jnp. deg2rad i0 sum mean prod var std max min ptp median cumsum cumprod diff sort flip transpose
x jnp. tril triu trace diagonal nansum nanmean nanvar nanmax cov corrcoef gradient trapezoid unwrap
p jnp. log log2 log10 log1p sqrt reciprocal
u jnp. arcsin arccos arctanh
xx jnp. add subtract multiply divide maximum minimum hypot arctan2 logaddexp logaddexp2
xx jnp. fmax remainder kron inner vdot tensordot
px jnp. power float_power
vv jnp. convolve correlate outer polyval polymul dot
ss jnp. matmul
x jnp. arccosh(2+a*a) clip(a,-.5,.5) where(a>0,a,a*a) roll(a,1) tile(a,2) repeat(a,2)
x jnp. pad(a,1,'reflect') copysign(a,-1.)
x jnp. quantile(a,.3) take(a,jnp.array([0,5,5])) cross(a[0,:3],a[1,:3]) vander(a[0]) floor(a)*a
xx jnp. einsum('ij,kj->ik',a,b) concatenate([a,b]) average(a,0,b*b)
xx jnp. interp(a[0],jnp.arange(4.)-2,b[0])
z jnp. abs angle real imag conj exp log sqrt sin tanh square reciprocal var prod
zz jnp. multiply divide vdot power
x nn. relu relu6 sigmoid softplus sparse_plus soft_sign silu log_sigmoid leaky_relu hard_sigmoid
x nn. hard_silu hard_tanh elu celu selu gelu glu squareplus mish softmax log_softmax logsumexp
x nn. standardize gelu(a,False) softmax(a,where=jnp.arange(4)>0)
ttt nn. dot_product_attention dot_product_attention(a,b,c,is_causal=True)
m nn. softmax log_softmax logsumexp
x special. erf erfc expit ndtr log_ndtr i0e i1 i1e
p special. gammaln gamma digamma entr exp1 polygamma(1,a) zeta(2.5,a) multigammaln(a+2,3)
u special. erfinv logit ndtri
pp special. betaln beta xlogy xlog1py gammainc gammaincc kl_div rel_entr poch
xxp stats. norm.logpdf norm.cdf cauchy.logpdf laplace.logpdf logistic.logpdf
pp stats. gamma.logpdf chi2.logpdf t.logpdf
upp stats. beta.logpdf
vvh stats. multivariate_normal.logpdf
s jnp.linalg. inv det slogdet qr pinv norm cond svd svdvals eigvals matrix_power(a,3) norm(a,'nuc')
h jnp.linalg. cholesky eigh eigvalsh
sv jnp.linalg. solve lstsq(a,b)[0]
w jnp.linalg. inv det svdvals norm
s linalg. expm lu lu_factor(a)[0] polar(a,method='svd')
sv linalg. solve_triangular lu_solve(linalg.lu_factor(a),b)
hv linalg. cho_solve(linalg.cho_factor(a),b)
v linalg. toeplitz
hv jax.scipy. sparse.linalg.cg(a,b,tol=1e-14)[0]
x jnp.fft. fft rfft fft2 rfft2 ihfft fftshift
z jnp.fft. fft ifft irfft fftn hfft
x jax.scipy. fft.dct fft.idct fft.dctn integrate.trapezoid
xs jax.scipy. signal.convolve2d signal.fftconvolve signal.correlate
x lax. logistic erf bessel_i1e cumlogsumexp cummax cummin top_k(a,2) integer_pow(a,-3) rev(a,(0,))
x lax. dynamic_slice(a,(1,1),(2,2)) reduce_window(a,-jnp.inf,lax.max,(2,2),(1,1),'VALID')
x lax. associative_scan(jnp.multiply,a) map(jnp.sin,a) cond(a[0,0]>0,jnp.sin,jnp.cos,a)
x lax. fori_loop(0,3,lambda*c:jnp.sin(c[1]),a) scan(lambda*c:(jnp.tanh(sum(c)),c[0]),a[0],a)
x lax. while_loop(lambda*c:c[0].var()<99,lambda*c:2*c[0]+jnp.sin(c[0]),a)
p lax. rsqrt lgamma
xx lax. complex atan2 dynamic_update_slice(a,b[:1],(1,0))
xx lax. conv(a[None,None],b[None,None],(1,1),'SAME')
"""
TORCH_TABLE = """
x torch. sin cos tan sinh cosh tanh asinh atan exp expm1 square abs sinc erf erfc sigmoid frac sum
x torch. mean prod var std amax median t tril trace diff cov corrcoef sort var_mean
x torch. cumsum(a,1) cumprod(a,1) logcumsumexp(a,1) logsumexp(a,1) topk(a,2)
x torch. cummax(a,0) clamp(a,-.5,.5)
p torch. log log1p sqrt rsqrt reciprocal lgamma digamma special.entr special.erfcx special.i1e
u torch. asin acos atanh erfinv logit special.ndtri
xx torch. mul div maximum hypot atan2 logaddexp kron cdist dist complex
px torch. pow polar
xxu torch. lerp addcmul
ss torch. matmul
z torch. abs angle real conj exp log sqrt sgn view_as_real
zz torch. mul div
x F. relu gelu silu mish elu selu softplus softsign logsigmoid hardswish hardtanh tanhshrink glu
x F. normalize dropout softmax(a,1) log_softmax(a,1) layer_norm(a,(4,)) rms_norm(a,(4,))
x F. cross_entropy(a,torch.tensor([0,3,1])) batch_norm(a,None,None,training=True)
x F. embedding(torch.tensor([0,2,2]),a)
m F. softmax(a,1) log_softmax(a,1)
xx F. mse_loss l1_loss huber_loss cosine_similarity linear binary_cross_entropy_with_logits
t F. max_pool2d(a,2) avg_pool2d(a,2) interpolate(a,scale_factor=2,mode='bilinear') group_norm(a,1)
tt F. conv2d
tt F. conv_transpose2d(a,b.transpose(0,1)) grid_sample(a,b[...,:2]/3,align_corners=True)
ttt F. scaled_dot_product_attention
s torch.linalg. inv det slogdet qr pinv svd svdvals matrix_exp lu matrix_norm eigvals cond
h torch.linalg. cholesky eigh eigvalsh
sv torch.linalg. solve
w torch.linalg. inv det svdvals
x torch.fft. fft rfft fft2 ihfft
z torch.fft. fft ifft irfft hfft
"""


class Operation(NamedTuple):
    name: str
    f: Callable
    args: list


def _sample_argument(kind, rng):
    def sample_normal(*shape):
        return rng.normal(size=shape)

    square = sample_normal(4, 4)
    return {
        "x": sample_normal(3, 4),
        "v": sample_normal(4),
        "t": sample_normal(1, 2, 4, 4),
        "p": rng.uniform(0.2, 3, (3, 4)),  # positive
        "u": rng.uniform(0.05, 0.95, (3, 4)),  # in the unit interval
        "m": np.where(np.tri(3, 4, 1), sample_normal(3, 4), -np.inf),  # masked
        "s": square,
        "h": square @ square.T + np.eye(4),  # positive definite
        "z": sample_normal(3, 4) + 1j * sample_normal(3, 4),
        "w": square + 1j * sample_normal(4, 4),
    }[kind]


def _parse_table(table, namespace, convert, seed):
    for line in table.strip().splitlines():
        kinds, prefix, *functions = line.split()
        arguments = ",".join("abc"[: len(kinds)])
        for function in functions:
            call = prefix + (function if "(" in function else f"{function}({arguments})")
            rng = np.random.default_rng([seed, zlib.crc32(call.encode())])
            args = [convert(_sample_argument(kind, rng)) for kind in kinds]
            yield Operation(
                f"{call} of {kinds}", eval(f"lambda {arguments}: {call}", namespace), args
            )


def list_jax_operations(seed=0):
    import jax
    from jax.scipy import linalg, special, stats

    namespace = {"jax": jax, "jnp": jax.numpy, "nn": jax.nn, "lax": jax.lax}
    namespace |= {"special": special, "stats": stats, "linalg": linalg}
    return list(_parse_table(JAX_TABLE, namespace, np.asarray, seed))


def list_torch_operations(seed=0):
    import torch

    return list(
        _parse_table(TORCH_TABLE, {"torch": torch, "F": torch.nn.functional}, torch.tensor, seed)
    )


def plant_error(operation, factor=1.001):
    """Return `operation` with the gradient of its last argument multiplied by `factor`."""
    *others, last = operation.args
    if isinstance(last, np.ndarray):
        import jax

        scale_gradient = jax.custom_jvp(lambda x: x)
        scale_gradient.defjvp(lambda x, tangent: (x[0], factor * tangent[0]))
    else:

        def scale_gradient(x):
            x = x.clone()
            x.register_hook(lambda g: factor * g)
            return x

    return operation._replace(
        f=lambda *args: operation.f(*args[: len(others)], scale_gradient(args[-1]))
    )
