"""An adapter for each family of recurrent and attention modules, from torch or from a third-party package."""
