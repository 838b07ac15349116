from tests.distributed import quantized, loading
CHECKS = {"f4": quantized.float_codes_under_powers_of_two}
