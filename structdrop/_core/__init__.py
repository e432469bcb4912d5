"""What every backend agrees on: specs, geometry, frames and the format of a mask. Nothing here launches."""
