from pyro_vcl.core.history import CURVES_KEPT, History, with_newest
from pyro_vcl.core.stored import restore_history, store_history


def fit(number):
    if number % 7 == 0:
        return History(converged=True)
    kl = {"a": (1.0, 2.0), "b": (3.0, number / 3)}
    return History((1, 5), (-9.0, -number / 7), kl, number % 2 == 0, None, "natural", "bfloat16")


def test_old_fits_keep_their_last_elbo_and_come_back_from_a_file():
    fits = ()
    for number in range(CURVES_KEPT + 30):
        fits = with_newest(fits, fit(number))
    assert [f.elbo[-1:] for f in fits] == [fit(n).elbo[-1:] for n in range(len(fits))]
    assert max(len(f.epochs) for f in fits[:30]) == 1
    assert fits[30:] == tuple(map(fit, range(30, len(fits))))

    tensors = {}
    stored = store_history(fits, tensors)
    assert len(stored) == CURVES_KEPT
    assert restore_history(stored, tensors) == fits
