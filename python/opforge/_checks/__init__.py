"""Float64 references and sample inputs, shared by `opforge check`, the benchmarks and the tests."""
