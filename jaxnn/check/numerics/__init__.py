"""The comparison of a scalar function's gradient with finite differences and with autodiff."""
