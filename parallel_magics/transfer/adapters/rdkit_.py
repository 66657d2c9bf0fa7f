"""Sends and tracks RDKit molecules, whose own pickle drops their properties and rounds their coordinates."""

import sys
from typing import Any

from parallel_magics.transfer.recipes import Recipe
from parallel_magics.transfer.reducers import whole


def _options() -> Any:
    return sys.modules["rdkit.Chem.rdchem"].PropertyPickleOptions


def content(molecule: Any) -> bytes:
    """Serialize a molecule with all its properties, and its coordinates at full precision."""
    return bytes(molecule.ToBinary(_options().AllProps | _options().CoordsAsDouble))


def reduce_molecule(molecule: Any) -> Recipe | None:
    """Send a molecule as its full `content`, with its Python attributes. Return None for a subclass."""
    if type(molecule).__module__ != "rdkit.Chem.rdchem":  # a subclass has a constructor of its own
        return None
    return whole.with_attributes((type(molecule), (content(molecule),)), vars(molecule))


def mark(molecule: Any) -> object:
    """Return a value that changes when the molecule does.

    Properties that RDKit computes count as a cache and are ignored, except for whether the atoms have been given
    charges.
    """
    options = _options()
    fields = options.MolProps | options.AtomProps | options.BondProps | options.PrivateProps | options.CoordsAsDouble
    charged = molecule.GetNumAtoms() and molecule.GetAtomWithIdx(0).HasProp("_GasteigerCharge")
    return hash(molecule.ToBinary(fields)), charged
