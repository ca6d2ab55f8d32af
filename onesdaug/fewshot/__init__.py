"""From features to answers: the heads, the predictor and the enrolment."""
