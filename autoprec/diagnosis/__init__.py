"""Why a run failed, and the smallest change that cures it."""
