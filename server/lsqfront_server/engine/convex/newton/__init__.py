"""Factors of the Newton systems that the interior point and the polish share."""
