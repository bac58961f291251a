"""Proofs about a fitted function, on a readout that a test states itself."""

from skeverywhere._forms.base import Scope
from skeverywhere._readers.registry import form_of


def prove(function, readout, domain, claim, **options):
    return form_of(function).prove(claim, Scope(readout, domain, **options))


def conditions(function, readout, domain, claim, *, nearest=False):
    return form_of(function).conditions(claim, Scope(readout, domain), nearest=nearest)
