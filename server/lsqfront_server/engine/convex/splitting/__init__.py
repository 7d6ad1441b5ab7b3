"""The splitting method, for losses where no factor is cheap."""
