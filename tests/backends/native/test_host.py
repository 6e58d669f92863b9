"""What the kernels ask of the processor."""

from llvmlite import binding as llvm

from rnnkit.backends.native import host
from rnnkit.backends.native.codegen import compiler


def test_a_processor_whose_features_llvm_cannot_read(monkeypatch):
    """Every aarch64 processor has what the kernels need, but an x86-64 one may lack fused multiply-adds."""
    monkeypatch.setattr(llvm, "get_host_cpu_features", llvm.FeatureMap)  # It is empty then.
    monkeypatch.setattr(compiler, "host", compiler.host.__wrapped__)
    monkeypatch.setattr(llvm, "get_process_triple", lambda: "arm64-apple-darwin")
    assert (compiler.host().lanes, host.obstacle()) == (4, None)
    monkeypatch.setattr(llvm, "get_process_triple", lambda: "x86_64-unknown-linux-gnu")
    assert "fused multiply-add" in host.obstacle()
