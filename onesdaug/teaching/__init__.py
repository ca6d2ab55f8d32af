"""From an unsorted heap to an enrolment: what `onesdaug teach` does behind its page."""
