"""Residuals stated as text: parsed against a fixed grammar and differentiated exactly."""
