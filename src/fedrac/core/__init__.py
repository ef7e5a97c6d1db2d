"""What every layer uses: arrays, moments, seeds, errors, files and spaces."""
