"""Costs that are not squares: their limit weights, and the interior point that takes any."""
