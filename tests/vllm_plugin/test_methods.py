"""Every MoE quantization method in vLLM is either served or declined."""

import re
from collections import Counter
from pathlib import Path

import pytest
import vllm

from moe_backends import UnsupportedError
from moe_backends.vllm_plugin.methods import METHODS, subclass_of
from tests.vllm_plugin.checkpoints import FAMILIES

DECLINED = {
    "bases and wrappers": """
        CompressedTensorsMoEMethod FusedMoEModularMethod OnlineMoEMethodBase QuarkMoEMethod
        _Fp8OnlineMoEBase""",
    "formats that we lack": """
        CompressedTensorsW4A8Int8MoEMethod CompressedTensorsW6A8Mxfp6MoEMethod
        CompressedTensorsW8A8Int8MoEMethod CompressedTensorsW8A8Mxfp8MoEMethod INCMxfp8MoEMethod
        Int8OnlineMoEMethod LutBOnlineMoEMethod ModelOptBlockQuantMoEMethod
        ModelOptInt8PbWoMoEMethod ModelOptMxFp8FusedMoE Mxfp8OnlineMoEMethod""",
    "online quantization to 4 bits": """
        Fp8BlockExpertsAsMxfp4FusedMoE Int4PerGroup32OnlineMoEMethod Mxfp4OnlineMoEMethod
        Nvfp4OnlineMoEMethod""",
    "checkpoints that we do not read": """
        CompressedTensorsW4A8Fp8MoEMethod HummingMoEMethod INCMxfp4MoEMethod QuarkNvfp4MoEMethod
        QuarkOCP_MX_MoEMethod QuarkW4A16Int4MoEMethod QuarkW4A8Fp8MoEMethod QuarkW8A8Fp8MoEMethod
        QuarkW8A8Int8MoEMethod QuarkW8A8Mxfp8MoEMethod""",
    "for other makers' GPUs": """
        CompressedTensorsW4A16FlydslMoEMethod DeepseekV4HeterogeneousMxfp4MoEMethod
        INCARKWNA16MoEMethod""",
    "a model's own": """
        MuseSparkFp8FusedMoE MuseSparkModelOptNvFp4FusedMoE MuseSparkOnlineMXFP4FusedMoE
        MuseSparkQuarkOCPMXFusedMoE MuseSparkQuarkW8A8Fp8FusedMoE MuseSparkUnquantizedFusedMoE
        NemotronShortcutModelOptMxfp8MoEMethod NemotronShortcutModelOptNvFp4MoEMethod
        NemotronShortcutMoEMethod""",
}


def methods_in_vllm():
    """How often each is defined. Read from the text, since many do not import on this machine."""
    classes = [
        (name, set(re.findall(r"\w+", bases)))
        for path in Path(vllm.__file__).parent.rglob("*.py")
        for name, bases in re.findall(r"^class (\w+)\(([^)]*)\)", path.read_text("utf-8"), re.M)
    ]
    found = Counter()
    while True:
        known = {"FusedMoEMethodBase", *found}
        more = Counter(name for name, bases in classes if bases & known)
        if more == found:
            return found
        found = more


def test_each_is_listed_once():
    found = methods_in_vllm()
    declined = [name for names in DECLINED.values() for name in names.split()]
    assert sorted(found) == sorted([*METHODS, *declined])
    assert all(found[name] == 1 for name in METHODS)


def test_each_served_method_has_a_family_of_checkpoint():
    tested_apart = {name for name in METHODS if "Online" in name} | {"MarlinMxfp4MoEMethod"}
    assert {family.method for family in FAMILIES.values()} == METHODS.keys() - tested_apart


def test_another_packages_namesake_is_declined():
    with pytest.raises(UnsupportedError, match="Fp8MoEMethod"):
        subclass_of(type("Fp8MoEMethod", (), {}))
