/* Real powers for the host to prepare a step with. Unlike pow(), these give the same last bit with
 * every C library, since they use only operations that IEEE 754 defines exactly. */
#pragma once

/* Returns `base`, which is finite and at least 1, to a power that is not positive. A result under
 * about 1e-100 is 0. */
double real_power(double base, double exponent);
