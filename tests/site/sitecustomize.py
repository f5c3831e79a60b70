"""Makes Python collect garbage seldom in every process of the tests, which start many.

At the default threshold, a third of the time that it takes to import torch goes to collections.
"""

import gc

gc.set_threshold(200_000)
