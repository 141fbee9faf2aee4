"""Read and write text, video, photos, weights and metrics, and name the files of a run."""
