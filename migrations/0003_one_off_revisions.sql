-- Only bare pods and Jobs have used the revision, so nothing will roll back to it once they stop coming.
ALTER TABLE revisions ADD COLUMN one_off boolean NOT NULL DEFAULT false;
