"""Write a planned conversion to the disk, so that its folder is whole or absent."""
