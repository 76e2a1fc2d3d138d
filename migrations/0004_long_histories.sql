-- The registries, repositories, tags and digests of a revision's images, to find it by any of them.
CREATE FUNCTION image_words(images text[]) RETURNS text[] LANGUAGE sql IMMUTABLE PARALLEL SAFE
    AS $$ SELECT regexp_split_to_array(array_to_string(images, ' '), '[ :@/]') $$;
CREATE INDEX revisions_by_image ON revisions USING gin (image_words(images)) WITH (fastupdate = off);
CREATE INDEX revisions_with_pods ON revisions (cluster) WHERE present;

-- Slipway 0.1 did not record owners. A workload that had one revision, for less than a day, was most
-- likely a uniquely named pod or Job. The next report of a revision replaces this guess.
UPDATE revisions lone SET one_off = true
WHERE present IS NULL AND seen_at < created_at + interval '1 day'
  AND NOT EXISTS (
      SELECT FROM revisions other
      WHERE (other.cluster, other.namespace, other.workload) = (lone.cluster, lone.namespace, lone.workload)
        AND other.id <> lone.id);
