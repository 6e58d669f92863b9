"""What every other folder builds on: argument checks, the precision rule, masks of steps, and meshes."""
