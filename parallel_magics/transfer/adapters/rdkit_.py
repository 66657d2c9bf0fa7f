"""RDKit's molecules, whose own pickle drops their fields and rounds their coordinates."""

import sys
from typing import Any

from parallel_magics.transfer.recipes import Recipe
from parallel_magics.transfer.reducers import whole


def _options() -> Any:
    return sys.modules["rdkit.Chem.rdchem"].PropertyPickleOptions


def content(molecule: Any) -> bytes:
    return bytes(molecule.ToBinary(_options().AllProps | _options().CoordsAsDouble))


def reduce_molecule(molecule: Any) -> Recipe | None:
    if type(molecule).__module__ != "rdkit.Chem.rdchem":  # a subclass has a constructor of its own
        return None
    return whole.with_attributes((type(molecule), (content(molecule),)), vars(molecule))


def mark(molecule: Any) -> object:
    """Differs once it has changed. What RDKit computes for a whole molecule is a cache; its atoms' charges are not."""
    options = _options()
    fields = options.MolProps | options.AtomProps | options.BondProps | options.PrivateProps | options.CoordsAsDouble
    charged = molecule.GetNumAtoms() and molecule.GetAtomWithIdx(0).HasProp("_GasteigerCharge")
    return hash(molecule.ToBinary(fields)), charged
