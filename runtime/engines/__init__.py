"""What all engines share, the frames that go into them, and the outcomes that come out."""
